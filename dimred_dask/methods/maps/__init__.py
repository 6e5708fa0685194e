"""What t-SNE and LLE share. Both lay out anchor rows from a neighbour graph, and then place any
other row by its nearest anchors."""
