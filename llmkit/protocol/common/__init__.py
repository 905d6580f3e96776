"""What every API shares: parsing a body, classifying errors, and writing a reply."""
