"""The PatchBatch descriptor networks, and the paper's pipeline from descriptors to dense flow."""
