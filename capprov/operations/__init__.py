"""What a user asks of a study: its status, SQL, cleaning, re-aggregation and previews."""
