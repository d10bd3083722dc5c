"""One file per operation: its public function and its plain-torch definition."""
