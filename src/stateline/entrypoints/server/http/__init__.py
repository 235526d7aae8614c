"""HTTP plumbing: connections, authentication, uploads, routes, and the server's lifetime."""
