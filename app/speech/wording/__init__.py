"""What happens to recognised words before a client sees them: secrets are taken out, and numbers are written."""
