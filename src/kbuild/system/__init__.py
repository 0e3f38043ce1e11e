"""What every layer needs of the machine: files, locks, folders and limits."""
