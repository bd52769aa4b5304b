"""What a trained model looks at, how it routes, and how it bears a change of viewpoint."""
