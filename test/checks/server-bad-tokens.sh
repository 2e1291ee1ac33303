# While one client keeps sending bad tokens to port 10250, a scraper is still served after its cached review has expired.
sed -i 's/^authentication: {/&webhook: {cacheTTL: 2s}, /' "$CONFIG"
start_agent
k create serviceaccount scraper
k create clusterrolebinding scraper --clusterrole system:kubelet-api-admin --serviceaccount default:scraper
token=$(k create token scraper)
scrape() { inside curl -ks -m 10 -o /dev/null -w '%{http_code}' -H "Authorization: Bearer $token" https://127.0.0.1:10250/metrics/resource; }
within 30 "the scraper is served" prints 200 scrape

inside python3 - "$BOX/answers" <<'PY' &
import http.client, ssl, sys, threading, time, uuid
answers, end = open(sys.argv[1], "a", buffering=1), time.time() + 90
def ask():
    server = http.client.HTTPSConnection("127.0.0.1", 10250, context=ssl._create_unverified_context())
    while time.time() < end:
        server.request("GET", "/metrics/resource", headers={"Authorization": f"Bearer {uuid.uuid4()}"})
        answer = server.getresponse()
        answer.read()
        answers.write(f"{answer.status}\n")
        time.sleep(0.1)
for _ in range(20):
    threading.Thread(target=ask).start()
PY
refused() { (($(grep -c 401 "$BOX/answers") > $1)); }
within 40 "the bad tokens have used up any burst" refused 200
throughout 20 "the scraper is served" prints 200 scrape
must "the bad tokens kept coming" refused 300
