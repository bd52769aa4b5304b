/* The best class. The logits become the probabilities, and are copied out unless `probabilities` is null. */
static int answer(const tensor *logits, float temperature, float *probabilities) {
    float *values = (float *)logits->values;
    const int classes = size_of(logits);
    int best = 0;
    for (int label = 1; label < classes; label++) best = values[label] > values[best] ? label : best;
    const float top = values[best];
    for (int label = 0; label < classes; label++) values[label] = (values[label] - top) / temperature;
    softmax(values, classes);
    if (probabilities) memcpy(probabilities, values, (size_t)classes * sizeof(float));
    return best;
}
