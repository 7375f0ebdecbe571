"""The program that reads a sheet, in a process of its own. It imports little, to start quickly."""
