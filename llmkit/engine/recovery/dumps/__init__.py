"""The `.llmdump` file that each incident leaves."""
