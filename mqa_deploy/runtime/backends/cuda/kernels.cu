// Each thread does one pixel or one anchor, with no shared memory, so the tests can also run this file on a CPU.

// The two source rows or columns that one row or column of the result mixes, and their 11-bit weights.
struct Tap {
    int first, second, first_weight, second_weight;
};

// `taps` holds those of the `height` rows, then those of the `width` columns.
// Strides are in bytes and may be negative, which is how RGB is read as BGR.
extern "C" __global__ void letterbox(
    const unsigned char* image, long long row_stride, long long column_stride, long long channel_stride,
    const Tap* taps, int height, int width, int top, int left,
    unsigned char* canvas, int canvas_height, int canvas_width, int channels, int padding) {
    int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= canvas_height * canvas_width) return;
    int y = pixel / canvas_width - top, x = pixel % canvas_width - left;
    unsigned char* out = canvas + (long long)pixel * channels;
    if (y < 0 || y >= height || x < 0 || x >= width) {
        for (int c = 0; c < channels; ++c) out[c] = padding;
        return;
    }
    Tap row = taps[y], column = taps[height + x];
    long long near = column.first * column_stride, far = column.second * column_stride;
    for (int c = 0; c < channels; ++c) {
        const unsigned char* upper = image + row.first * row_stride + c * channel_stride;
        const unsigned char* lower = image + row.second * row_stride + c * channel_stride;
        int above = upper[near] * column.first_weight + upper[far] * column.second_weight;
        int below = lower[near] * column.first_weight + lower[far] * column.second_weight;
        out[c] = (((row.first_weight * (above >> 4)) >> 16) + ((row.second_weight * (below >> 4)) >> 16) + 2) >> 2;
    }
}

// One of the network's outputs: `width` numbers for each anchor.
struct Output {
    const float* values;
    long long width;
};

// Appends a row for each anchor with a logit above the floor: its index, then its numbers from each output.
// NaN counts as above. control[0] is the floor's bits; control[1 + image] counts that image's rows.
extern "C" __global__ void select_anchors(
    const float* logits, int batch, int anchors, int classes,
    const Output* outputs, int output_count, int row_width, int* control, float* rows) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= batch * anchors) return;
    const float* own = logits + (long long)index * classes;
    float floor = *(const float*)control;
    bool keep = false;
    for (int c = 0; c < classes; ++c) keep |= !(own[c] <= floor);
    if (!keep) return;
    int image = index / anchors;
    float* row = rows + ((long long)image * anchors + atomicAdd(control + 1 + image, 1)) * row_width;
    *row++ = index % anchors;
    for (int o = 0; o < output_count; ++o) {
        Output output = outputs[o];
        for (int c = 0; c < output.width; ++c) *row++ = output.values[index * output.width + c];
    }
}
