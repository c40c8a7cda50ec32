"""Real workers on an in-memory broker, pricing for a simulated market."""
