"""The tensor store (a folder or an S3 bucket), and the database's record of what it holds."""
