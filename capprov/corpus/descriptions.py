"""What zero-shot labelling compares documents with. The texts here are model-written.

An embedding follows subject more than form, so formats also get phrases of the kind that such pages contain.
"""

from collections.abc import Sequence

from capprov.study.corpus import CustomLabel
from capprov.study.taxonomy import Axis

_DESCRIPTIONS = {
    "software": (
        "using computer software, apps and online services",
        "how to install, configure and use a program: Windows, Excel, Photoshop, browser, email, antivirus",
        "cloud platform, SaaS features, user accounts, social media tools, WordPress plugins, download",
    ),
    "software_development": (
        "programming and software development",
        "source code, functions, classes, API, compiler errors, Python, Java, JavaScript, SQL",
        "developers, open source projects, git, web frameworks, algorithms, databases, Linux servers",
    ),
    "electronics_and_hardware": (
        "computer hardware and consumer electronics",
        "smartphones, laptops, cameras, televisions, headphones, printers, batteries and chargers",
        "circuits, chips, processors, memory, routers, cables, device specifications",
    ),
    "science_math_and_technology": (
        "science, mathematics and engineering research",
        "physics, chemistry, biology, astronomy, space, geology, climate, species and ecology",
        "scientists, laboratory experiments, equations, theorems, statistics, genes and molecules",
    ),
    "entertainment": (
        "music, movies, television and celebrities",
        "a band's new album, songs, concerts and tours",
        "film and TV series episodes, actors, directors, theatre, comedy, anime, streaming",
    ),
    "games": (
        "video games, board games and gambling",
        "gameplay, players, levels, quests, characters, Xbox, PlayStation, Nintendo, Minecraft",
        "casino, poker, slots, card games, puzzles, chess, role-playing",
    ),
    "literature": (
        "books, literature, philosophy and language",
        "a novel, its author, plot and characters; poetry, short stories, fiction",
        "writers, readers, publishing, literary criticism, grammar and the meaning of words",
    ),
    "art_and_design": (
        "visual art, design and architecture",
        "artists, paintings, sculpture, drawing, galleries, museums and exhibitions",
        "photography, photographers, graphic design, illustration, typography, architects",
    ),
    "fashion_and_beauty": (
        "fashion, clothing and beauty",
        "dresses, shoes, shirts, handbags, jewelry, watches, outfits and style",
        "makeup, cosmetics, skin care, hair salon, perfume, nails",
    ),
    "food_and_dining": (
        "food, cooking and drinks",
        "recipes, ingredients, baking, dinner, chicken, vegetables, dessert",
        "restaurants, chefs, menus, wine, beer, coffee, groceries",
    ),
    "home_and_hobbies": (
        "home improvement, gardening, crafts and pets",
        "furniture, kitchen, bathroom, decor, cleaning, appliances, plumbing and DIY repairs",
        "garden plants, dogs and cats, sewing, knitting, toys, collecting",
    ),
    "sports_and_fitness": (
        "sports and fitness",
        "football, basketball, baseball, soccer, golf: teams, players, coach, season, league scores",
        "workout, gym, running, cycling, yoga, fishing and hunting, athletes and races",
    ),
    "social_life": (
        "family, relationships and community life",
        "dating, marriage, weddings, parenting, children, friendship and feelings",
        "charity volunteers, community events, birthdays, obituaries and funerals",
    ),
    "education_and_jobs": (
        "education, schools and careers",
        "students, teachers, university courses, degrees, exams, scholarships, admissions",
        "job openings, resumes, interviews, employers, training and recruitment",
    ),
    "religion": (
        "religion and spirituality",
        "God, Jesus, the Bible, church, prayer, faith, sermons and worship",
        "Islam, Judaism, Buddhism, Hinduism, meditation, astrology, the soul",
    ),
    "politics": (
        "politics, government and social issues",
        "elections, president, congress, parliament, parties, candidates and voters",
        "foreign policy, war, human rights, immigration, activists and protests",
    ),
    "finance_and_business": (
        "finance, business and the economy",
        "banks, loans, mortgages, insurance, taxes, stocks, investors, cryptocurrency",
        "companies, marketing, sales, management, entrepreneurs, real estate, revenue",
    ),
    "industrial": (
        "industry, manufacturing and raw materials",
        "factories, machinery, steel, pumps, valves, chemicals, industrial equipment suppliers",
        "mining, oil and gas, power plants, energy, agriculture and farmers, construction, waste",
    ),
    "transportation": (
        "cars, vehicles and transportation",
        "engines, car parts, tires, trucks, motorcycles, dealers and driving",
        "trains, buses, aircraft, ships, roads, traffic, freight and logistics",
    ),
    "health": (
        "health and medicine",
        "patients, doctors, hospitals, disease, symptoms, treatment, surgery and drugs",
        "mental health, therapy, nutrition, diet, supplements, dental care",
    ),
    "travel_and_tourism": (
        "travel and tourism",
        "hotels, resorts, vacation rentals, flights, booking, cruises",
        "a trip, tours, sightseeing, beaches, national parks, camping, places to visit",
    ),
    "history_and_geography": (
        "history and geography",
        "ancient civilizations, kings and empires, archaeology, historic battles, World War II",
        "nineteenth century archives, genealogy, heritage, the population and location of a town",
    ),
    "crime_and_law": (
        "crime, police and law",
        "police arrested a suspect, charged with murder, theft or fraud; prison and victims",
        "courts, judges, attorneys, lawsuits, legal rights, statutes",
    ),
    "adult_content": ("pornography and explicit adult content", "erotic videos, sex cams, escorts, nude pictures"),
    "academic_writing": (
        "an academic research paper with an abstract, methods, results and references",
        "Abstract. In this paper we examine the effects. Our results suggest a significant association (et al., 2012).",
        "Journal, volume, issue, pages, DOI, keywords, thesis, university department",
    ),
    "nonfiction_writing": (
        "a long essay, editorial or opinion piece that argues a point",
        "Yet the deeper question is what this says about our society and culture, and why it has come to matter.",
    ),
    "creative_writing": (
        "a story, poem or song lyrics",
        'Chapter 1. She looked at him and sighed. "I don\'t know," he whispered, his eyes on the door.',
        "Oh my love, the night is long, my heart, the wind, the stars, a dream",
    ),
    "personal_blog": (
        "a post on a personal blog about my day and my thoughts",
        "Last weekend I finally had some time, so I thought I would share what I've been up to. It was so much fun!",
        "Monday, March 5, 2012. Sorry I haven't posted in a while.",
    ),
    "news_article": (
        "a news report by a journalist",
        "Officials said on Tuesday that the decision came after weeks of talks, a spokesman told reporters (Reuters).",
    ),
    "news_org": (
        "a press release or announcement by an organization",
        "We are pleased to announce today our new partnership, award and launch. For immediate release.",
        "Join us for our annual event. Register now. Date, time and venue.",
    ),
    "audio_transcript": (
        "the transcript of an interview, podcast or speech",
        "HOST: Welcome to the show, thanks for joining us. GUEST: Thank you for having me. Yeah, you know, I think",
        "Interview: we sat down and asked, tell us how you got started?",
    ),
    "knowledge_article": (
        "an encyclopedia article that explains a subject",
        "From Wikipedia, the free encyclopedia. The term refers to a type, also known as. Definition, history.",
    ),
    "faq": (
        "FAQ: frequently asked questions",
        "Q: What is it? A: Yes, you can. Q: How much does it cost? How long does it take? Do I need one?",
    ),
    "q_a_forum": (
        "a question asked on a Q&A site, with answers from other users",
        "I am trying to do this but it doesn't work. Does anyone know why? Any help is appreciated. Best answer.",
    ),
    "tutorial": (
        "a how-to guide with step by step instructions",
        "In this tutorial you will learn how to make it. What you need. Step 1. Step 2. Next, finally.",
    ),
    "documentation": (
        "technical documentation or a reference manual",
        "Syntax, parameters, return value, options, default, specification, requirements, version, release notes",
    ),
    "structured_data": (
        "a table, database record or data sheet",
        "| Name | Type | Date | Number | Location | Total | Status | ID | 12 | 3.5 | 2014 |",
    ),
    "content_listing": (
        "an index page that lists links, posts or search results",
        "Showing 1-20 of 134 results. Sort by. Browse categories. Archive, tagged posts. Read more. Next page.",
    ),
    "listicle": (
        "an article in the form of a numbered list",
        "Top 10 best things you should know. 7 reasons why. 5 tips and ways. Here are our picks.",
    ),
    "product_page": (
        "a page that sells a product or service",
        "Product description, features, size, color. Price $29.99. In stock. Add to cart. Free shipping.",
    ),
    "user_review": (
        "customer reviews and ratings",
        "5 out of 5 stars. I bought this and love it, great quality and friendly service. Highly recommend.",
    ),
    "customer_support": (
        "a help center or customer support page",
        "Having trouble? Contact our support team. Troubleshooting, reset your password, returns and refunds.",
    ),
    "spam_ads": (
        "spam and advertising stuffed with keywords",
        "best cheap buy online free download top deals near me, click here, bonus, cheap essay, no prescription",
    ),
    "about_org": (
        "the About Us page of a company or organization",
        "Founded in 1995, we are a leading provider. Our mission, our team and years of experience serve our clients.",
    ),
    "about_pers": (
        "a person's profile, biography or About Me page",
        "She holds a degree from the university and has worked for 15 years. He lives with his wife and children.",
        "Hi, my name is Sam. About me: my interests and my background. Member profile.",
    ),
    "legal_notices": (
        "terms and conditions, privacy policy or legal disclaimer",
        "By using this website you agree to these terms. We shall not be liable. Personal data, cookies, copyright.",
    ),
    "comment_section": (
        "a discussion thread with comments from several users",
        "Originally posted by. Quote. Reply. Join date, posts. lol I agree, thanks guys, just my two cents.",
    ),
    "truncated": (
        "a short preview of an article behind a paywall",
        "Subscribe or log in to continue reading the full article. Already a subscriber? Sign in for access...",
    ),
}


def describe_labels(axis: Axis, custom: Sequence[CustomLabel] | None) -> list[list[str]]:
    """One or more texts for each label, in the axis's order."""
    if custom:
        return [[label.description or label.name] for label in custom]
    return [list(_DESCRIPTIONS[slug]) for slug in axis.slugs]
