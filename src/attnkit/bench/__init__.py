"""Times attnkit beside its peers, after checking every result against float64."""
