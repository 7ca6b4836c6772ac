"""Synthetic image pairs with exact flow and occlusion.

A scene is a stack of textured layers, each of which moves by a homography and a smooth deformation.
`generator.generate_scene` selects a row of `scene_types.SCENE_TYPES`, composes its layers, renders them (`renderer`)
and applies `camera_effects`.

Sizes are (height, width), and points and vectors are (x, y) in px. Lists of layers run from back to front. A scene
takes all its random numbers from one generator, so adding, removing or reordering a draw changes the scene of a seed.
"""
