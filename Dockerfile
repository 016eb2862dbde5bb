# See docs/containers.md. The first stage has the C++ compiler that pyjpegls, of the dicom extra, needs.
FROM python:3.14 AS build
ARG PIP_ARGS=""
COPY . /src
RUN python -m pip install --no-cache-dir --target /opt/monai_ext $PIP_ARGS "/src[dicom,onnx]"

FROM python:3.14-slim
COPY --from=build /opt/monai_ext /opt/monai_ext
ENV PYTHONPATH=/opt/monai_ext
# `docker run --user` may specify an id with no passwd entry, and `import monai` needs a user name.
ENV USER=nobody
ENV MPLCONFIGDIR=/tmp/matplotlib
ENV ORT_DISABLE_TELEMETRY=1
USER 65534
WORKDIR /data
ENTRYPOINT ["python", "-m", "monai_ext"]
