"""The types that stages exchange, and the interfaces that they implement."""
