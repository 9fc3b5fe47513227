"""A reader for each format, from a `Folder` to a `DatasetInfo`."""
