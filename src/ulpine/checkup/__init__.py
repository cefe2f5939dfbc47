"""The doctor's work: testing a GPU or runtime with suites of graphs, each given to the same judge as a user's model."""
