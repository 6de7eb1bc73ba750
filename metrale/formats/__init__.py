"""The formats that operands are stored in, each kind behind one interface."""
