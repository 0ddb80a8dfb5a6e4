// A "network" whose every output is one byte of the input, so that NumPy can say exactly what it must give.
extern "C" __global__ void toy_network(
    const unsigned char* images, int batch, int image_bytes, int anchors, int classes, int hop,
    float* boxes, float* logits) {
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= batch * anchors) return;
    const unsigned char* image = images + (long long)(index / anchors) * image_bytes;
    int first = (long long)(index % anchors) * hop % image_bytes;
    for (int side = 0; side < 4; ++side) boxes[index * 4 + side] = 1.f + image[(first + side) % image_bytes] / 64.f;
    for (int c = 0; c < classes; ++c) logits[index * classes + c] = (image[(first + c) % image_bytes] - 240.f) / 8.f;
}
