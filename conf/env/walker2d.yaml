id: Walker2d-v5
