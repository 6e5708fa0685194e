"""t-SNE: affinities between neighbours, the forces they give, and the descent along them."""
