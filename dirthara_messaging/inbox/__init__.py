"""Messages in. consumer reads a broker, parsing turns each message into rows, and storing commits them."""
