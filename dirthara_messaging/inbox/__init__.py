"""Messages in. consumer reads a broker, and receiving turns each message into rows."""
