# A CPU server:
#   docker build -t lorakit .
#   docker run --stop-timeout 30 -p 127.0.0.1:8000:8000 -e LORAKIT_API_KEY -v lorakit-models:/home/lorakit/.cache lorakit
# Answers get 25 seconds to finish after SIGTERM, and by default Docker waits only 10.
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
RUN python -m venv /opt/lorakit
RUN /opt/lorakit/bin/pip install torch --index-url https://download.pytorch.org/whl/cpu
COPY . /source
RUN /opt/lorakit/bin/pip install /source

FROM python:3.12-slim
RUN useradd --create-home lorakit && install --directory --owner lorakit /home/lorakit/.cache
COPY --from=build /opt/lorakit /opt/lorakit
USER lorakit
WORKDIR /home/lorakit
EXPOSE 8000
ENTRYPOINT ["/opt/lorakit/bin/lorakit"]
CMD ["serve", "--host", "0.0.0.0"]
