"""Many runs that differ in their routing, and the table that compares them."""
