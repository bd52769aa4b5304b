/* EM routing. A type's `biases` are beta_a and beta_u. */
static void em_rule(parent *parents, int types, int iteration, const float *constants, const float *biases) {
    const float variance_floor = constants[0], likelihood_weight = constants[1];
    const float fixed_cost = constants[2], cost_of_mass = constants[3], temperature = constants[4 + iteration];
    for (; types; types--, parents++, biases += 2) {
        float log_sigma = 0;
        for (int entry = 0; entry < ENTRIES; entry++) {
            const float variance = parents->variance[entry] + variance_floor;
            log_sigma += 0.5f * logf(variance);
            parents->pose[entry] = parents->mean[entry];
            parents->precision[entry] = likelihood_weight / variance;
        }
        const float cost = fixed_cost * log_sigma + cost_of_mass * parents->mass * (biases[1] * (int)ENTRIES + log_sigma);
        const float logit = parents->logit = temperature * (biases[0] - cost);
        parents->bias = (logit < 0 ? logit : 0) - log1pf(expf(-fabsf(logit))) - likelihood_weight * log_sigma;
    }
}
