"""Every private name of dlt that we use, and every patch. Read this package again when raising dlt's version."""
