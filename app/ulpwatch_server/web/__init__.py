"""What all routes share: dependencies, error responses, request limits and security headers."""
