"""A sparse ResNet that classifies point clouds."""
