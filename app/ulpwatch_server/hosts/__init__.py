"""The workers that serve this database, and what each can run."""
