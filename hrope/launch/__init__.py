"""Training jobs in processes of their own: one job, a sweep of them, or only their cost."""
