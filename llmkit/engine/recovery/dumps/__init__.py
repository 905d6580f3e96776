"""The `.llmdump` file that is written for each incident."""
