"""One thin module a command: parse, call the library, print. Heavy imports wait until they are needed."""
