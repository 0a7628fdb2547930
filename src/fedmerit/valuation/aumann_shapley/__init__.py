"""The Aumann-Shapley value (Aumann and Shapley 1974), with every row a vanishing player.

Give site i's loss L_i the weight t_i, and let θ(t) minimise Σ t_i L_i(θ) + |θ|²/2. With U minus the
held-out loss, g_i the site's gradient and H the total Hessian,

    φ_i = ∫ ∂U/∂t_i dt = -∫ ∇U(θ(t))ᵀ (tH + I)⁻¹ g_i dt,  along t_1 = ... = t_N = t.

Each fold judges a model of the others, which is one Newton step from the shared θ(t). So the sums
that train are the sums that judge, and no site reports a score. The path ends where U is greatest:
beyond that point rows only overfit. The coordinator sees only totals, and each site works out its φ_i.
"""
