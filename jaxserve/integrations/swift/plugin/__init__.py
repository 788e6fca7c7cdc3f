"""ms-swift puts the folder of a plug-in first on `sys.path`, so this one holds nothing else."""
