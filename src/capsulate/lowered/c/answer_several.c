/* The likeliest class. Each class's own probability is copied out, unless `probabilities` is null. */
static int answer_several(const tensor *logits, float offset, float temperature, float *probabilities) {
    const float *values = (const float *)logits->values;
    int best = 0;
    for (int label = 0; label < size_of(logits); label++) {
        best = values[label] > values[best] ? label : best;
        if (probabilities) probabilities[label] = 1.0f / (1.0f + expf((offset - values[label]) / temperature));
    }
    return best;
}
