"""What the parties compute with: private set intersection, Paillier encryption and secret sharing."""
