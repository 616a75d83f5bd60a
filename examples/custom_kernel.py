"""Run a blur that is written in OpenCL C, on images, between a built-in dequantise and quantise."""

import numpy as np
from skimage import data

import tilewise as tw

# In NHWC4, a pixel holds four channels, and the next column of the picture is `slices` pixels on.
SOURCE = """
kernel void blur(read_only image2d_t src, write_only image2d_t dst, int slices) {
    int x = get_global_id(0), y = get_global_id(1), width = get_global_size(0);
    int left = x < slices ? x : x - slices, right = x + slices < width ? x + slices : x;
    float4 sides = read_imagef(src, (int2)(left, y)) + read_imagef(src, (int2)(right, y));
    write_imagef(dst, (int2)(x, y), 0.25f * sides + 0.5f * read_imagef(src, (int2)(x, y)));
}
"""


def run_blur(src: tw.Memory, dst: tw.Memory, stream: object) -> None:
    """Copy `src` to an OpenCL image, blur that into another, and copy the result to `dst`."""
    runtime = src.engine.runtime
    runtime.load_source("filters", SOURCE)
    before, after = (runtime.create_tensor_image(src.shape, "f32") for _ in range(2))
    runtime.write_image(before, src, stream)
    kernel = runtime.build_kernel("filters", "blur")
    kernel.set_args(before, after, before.width // src.shape[3])
    runtime.run(kernel, (before.width, before.height), stream=stream)
    runtime.read_image(after, dst, stream)


def main() -> None:
    engine = tw.engine("opencl")
    photo = data.astronaut()[None].transpose(0, 3, 1, 2)
    blur = tw.CustomKernel("blur", infer=lambda src: tw.MemoryDesc(src.shape, "f32"), run=run_blur)

    graph = tw.Graph(engine)
    pixels = graph.input(tw.MemoryDesc(photo.shape, "u8", "nhwc"), "pixels")
    blurred = graph.add(blur, graph.add(tw.dequantize, pixels, 1 / 256))
    graph.output(graph.add(tw.quantize, blurred, 1 / 256, dtype="u8"))
    compiled = graph.compile()

    on_device = tw.reorder(photo, out=engine.create_memory(pixels.desc))
    result = tw.reorder(compiled.execute(on_device), out=np.empty_like(photo))
    edged = np.pad(photo.astype(np.float32), ((0, 0), (0, 0), (0, 0), (1, 1)), "edge")
    np.testing.assert_array_equal(
        result, np.rint((edged[..., :-2] + 2 * edged[..., 1:-1] + edged[..., 2:]) / 4)
    )

    compiled.profiling = True
    compiled.execute(on_device)
    print(f"On {engine.name}, the result equals NumPy's.\n{compiled.profile()}")


if __name__ == "__main__":
    main()
