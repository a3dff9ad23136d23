ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY crds crds
COPY operator operator
# constraints.txt pins every dependency, direct or not. Bytecode is made to ignore file times: a builder may round
# them, and a pod with a read-only root would then compile it again at every start.
RUN python -m venv --without-pip /opt/sidestep \
 && pip --python /opt/sidestep/bin/python install --no-cache-dir --no-compile --constraint constraints.txt . \
 && python -m compileall -q --invalidation-mode unchecked-hash /opt/sidestep/lib

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/sidestep /opt/sidestep
ENV PATH=/opt/sidestep/bin:/usr/local/bin:/usr/bin:/bin
# A number, so that the kubelet can check runAsNonRoot.
USER 65532:65532
EXPOSE 8081 9443
ENTRYPOINT ["sidestep"]
CMD ["run"]
