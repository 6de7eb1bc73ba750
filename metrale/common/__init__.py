"""What every family uses: argument checks and arrays, reprs, and atomic writes."""
