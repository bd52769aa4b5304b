/* Dynamic routing between vector capsules. A vote's logit is its agreement with the sum of the earlier outputs, so
   neither votes nor logits are stored. */
enum { CHILD_SIZE = 8 };

static float dot(const float *a, const float *b, int size) {
    float sum = 0;
    for (int i = 0; i < size; i++) sum = MULTIPLY_ADD(a[i], b[i], sum);
    return sum;
}

static void squash(float *vector, int size) {
    const float squared = dot(vector, vector, size), factor = squared / (1 + squared) / sqrtf(squared + 1e-7f);
    for (int i = 0; i < size; i++) vector[i] *= factor;
}

/* `weights` are [children][CHILD_SIZE][parents][size], with a scale for each child. A parent beyond the classes is
   spare. `scratch` holds three times the parents' capsules, and a share for each. */
static void route(const tensor *children, const tensor *poses, const tensor *lengths, const weight *weights,
                  const float *scales, int parents, int iterations, void *scratch) {
    const int size = poses->channels / lengths->channels, width = parents * size;
    float *RESTRICT votes = (float *)scratch, *RESTRICT totals = votes + width;
    float *RESTRICT agreed = totals + width, *RESTRICT shares = agreed + width;
    memset(agreed, 0, (size_t)width * sizeof(float));
    for (int iteration = 0; iteration < iterations; iteration++) {
        memset(totals, 0, (size_t)width * sizeof(float));
        for (int child = 0; child < size_of(children) / CHILD_SIZE; child++) {
            const weight *own = weights + child * CHILD_SIZE * width;
            float vector[CHILD_SIZE];
            for (int i = 0; i < CHILD_SIZE; i++) vector[i] = load(children, child * CHILD_SIZE + i);
            squash(vector, CHILD_SIZE);
            for (int j = 0; j < width; j++) {
                float sum = 0;
                UNROLL for (int i = 0; i < CHILD_SIZE; i++) sum = MULTIPLY_ADD(vector[i], (float)own[i * width + j], sum);
                votes[j] = scales[child] * sum;
            }
            for (int p = 0; p < parents; p++) shares[p] = iteration ? dot(votes + p * size, agreed + p * size, size) : 0;
            softmax(shares, parents);
            for (int p = 0; p < parents; p++) {
                for (int j = p * size; j < (p + 1) * size; j++) totals[j] = MULTIPLY_ADD(shares[p], votes[j], totals[j]);
            }
        }
        for (int p = 0; p < parents; p++) squash(totals + p * size, size);
        for (int j = 0; j < width; j++) agreed[j] += totals[j];
    }
    memcpy(poses->values, totals, (size_t)poses->channels * sizeof(float));
    for (int p = 0; p < lengths->channels; p++) {
        ((float *)lengths->values)[p] = sqrtf(dot(totals + p * size, totals + p * size, size));
    }
}
