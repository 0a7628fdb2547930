"""Between the coordinator and the sites: queries, their one way out, and the engines that carry them."""
