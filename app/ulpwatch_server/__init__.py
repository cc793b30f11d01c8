"""The API and the dashboard. Private: programs use the HTTP routes."""
