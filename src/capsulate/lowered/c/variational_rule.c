/* For x of at least 1. */
static float digamma_of(float x) {
    const float y = x + 3, z = 1 / (y * y);
    return logf(y) - 0.5f / y - z * (1.0f / 12 - z * (1.0f / 120 - z / 252)) - 1 / x - 1 / (x + 1) - 1 / (x + 2);
}

/* Variational-Bayes routing. A type's `biases` are beta_a and beta_u. */
static void variational_rule(parent *parents, int types, int iteration, const float *constants, const float *biases) {
    const float entries = (float)ENTRIES, log_2 = 0.69314718f, log_2_pi_e = 2.83787707f;
    float total = 0;
    (void)iteration, (void)constants;
    for (int type = 0; type < types; type++) total += 1 + parents[type].mass;
    for (; types; types--, parents++, biases += 2) {
        const float mass = parents->mass, kappa = 1 + mass, nu = entries + kappa;
        const float log_share = digamma_of(kappa) - digamma_of(total);
        float log_precision = entries * log_2;
        for (int entry = 0; entry < ENTRIES; entry++) {
            const float pose = parents->pose[entry] = mass / kappa * parents->mean[entry];
            const float scatter = 1 + mass * parents->variance[entry] + pose * parents->mean[entry];
            parents->precision[entry] = nu / scatter;
            log_precision += digamma_of((nu - (float)entry) / 2) - logf(scatter);
        }
        parents->bias = log_share + (log_precision - entries / kappa) / 2;
        parents->logit = biases[0] - biases[1] - expf(log_share) * (entries * log_2_pi_e - log_precision) / 2;
    }
}
