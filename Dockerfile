# `anger serve` with the accurate model, on a CPU. Untried: this file has not been built.
# docs/install.md has the commands.
FROM python:3.15-slim AS build
# The index of PyTorch's CPU builds, from https://pytorch.org/get-started/locally/.
# Without it, pip installs the default build, which includes CUDA's libraries.
ARG TORCH_INDEX_URL
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/venv \
    && pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch torchaudio
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY anger anger
COPY conf conf
RUN pip install ".[serve]" && anger download accurate --output /opt/model

FROM python:3.15-slim
COPY --from=build /opt/venv /opt/venv
COPY --from=build /opt/model /opt/model
RUN useradd --create-home --uid 10001 anger
USER 10001
ENV PATH=/opt/venv/bin:$PATH HF_HUB_OFFLINE=1
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
# Binding to every interface requires ANGER_API_KEY.
ENTRYPOINT ["anger", "serve", "--model", "/opt/model", "--host", "0.0.0.0", "--port", "8000"]
