"""What limited each cell and what to try, and what separates one engine from another."""
