# An example. The tests build the wheel from the files that it copies, but the image itself has not
# been built. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t llmkit .
#   docker run --gpus all -p 8000:8000 -e VLLM_API_KEY \
#       -v ~/.cache/huggingface:/root/.cache/huggingface -v llmkit-dumps:/root/.local/state/llmkit \
#       llmkit --model HuggingFaceTB/SmolLM2-135M-Instruct

FROM python:3.11-slim

# Triton compiles its launchers at run time. That takes gcc, and Python's headers, which the base has.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's wheels bring CUDA and Triton, and the NVIDIA runtime brings the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY pyproject.toml constraints.txt README.md /src/
COPY llmkit /src/llmkit
COPY datasets /src/datasets
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src && rm -rf /src

EXPOSE 8000
# Arguments are those of vLLM's image: MODEL or --model, and then any flags. A later --host wins.
ENTRYPOINT ["llmkit", "serve", "--host", "0.0.0.0"]
