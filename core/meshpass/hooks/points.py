"""The points of compilation that a pass orders itself by, so that it need not know other plugins."""

POINTS: dict[str, dict[str, str]] = {
    "capture": {},
    "forward": {
        "weights split": "Annotations say which weights are split, and the model's ops are still as captured.",
        "ops fused": "Runs of ops that have a better kernel together have been replaced.",
        "layouts asked": "Annotations say which weights and values are split, and ops are in their parallel form.",
        "precision chosen": "Casts are in place, and every value has its final dtype.",
        "regions marked": "Ops that are to be recomputed carry their tag.",
        "stages assigned": "Every op that belongs to a pipeline stage has its mesh.",
        "positions split": "Each rank has its own positions of a sample, if those are split at all.",
        "rows chosen": "Rows that cannot reach the loss have been dropped, so sizes may be ragged.",
    },
    "step": {
        "gradients formed": "Backward gives each gradient in the dtype and layout in which it is reduced.",
        "update formed": "The loss is scaled, and the update has its final operands.",
        "activations chosen": "It is settled what backward keeps and what it computes again.",
        "layouts final": "Weights, gradients and optimizer state lie where they will stay.",
        "compute final": "Every op that computes is in the form in which it runs.",
        "transfers placed": "Every value that changes stages has its reshard.",
    },
    "post": {
        "schedule fixed": "Every op has its job, and the jobs have their order.",
        "collectives placed": "Collectives have their buckets, and stand where they start.",
    },
}
"""For each phase, its points in order, with what holds from each on."""

RELEASED_PASSES = {
    "mpu": ("", "layouts asked"),
    "amp": ("layouts asked", "precision chosen"),
    "recompute.regions": ("precision chosen", "regions marked"),
    "pipeline.stages": ("regions marked", "stages assigned"),
    "mpu.weight_gradients": ("", "gradients formed"),
    "amp.gradients": ("", "gradients formed"),
    "amp.scaling": ("gradients formed", "update formed"),
    "recompute": ("update formed", "activations chosen"),
    "sharding": ("activations chosen", "layouts final"),
    "pipeline.transfers": ("compute final", "transfers placed"),
    "pipeline.schedule": ("", "schedule fixed"),
    "overlap": ("schedule fixed", "collectives placed"),
}
"""The points after and before which these passes stand, for versions of their plugins that name no points."""
