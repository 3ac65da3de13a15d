"""The Newton optimiser, small linear algebra and test statistics that engines share."""
