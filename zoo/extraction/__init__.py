"""Features of whole data sets: the manifest, the job, and the folder that it fills."""
