# NOT BUILT: this file has not been tried with a Docker engine. docs/service.md has the commands.

FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY kernels kernels
COPY src src
# The kernels are built for every instruction set and chosen at run time, so the image suits any processor
# of its family.
RUN python -m venv /opt/longstride && /opt/longstride/bin/pip install --no-cache-dir .

FROM python:3.12-slim
COPY --from=build /opt/longstride /opt/longstride
RUN useradd --uid 1000 longstride && install -d -o longstride -m 0700 /data
USER 1000
# Inside a container it must listen on every interface. Publish the port to 127.0.0.1, or set a key.
ENV PATH=/opt/longstride/bin:$PATH \
    HF_HOME=/data/huggingface \
    LONGSTRIDE_CACHE=/data/cache \
    LONGSTRIDE_HOST=0.0.0.0 \
    LONGSTRIDE_PORT=8000
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['LONGSTRIDE_PORT'])); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["longstride"]
CMD ["serve"]
